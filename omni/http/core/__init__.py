"""What every API shares: access, bodies and replies, and the requests that generate."""
