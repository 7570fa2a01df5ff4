"""Transcripts of whole recordings, from a server that runs Whisper. A stage and the HTTP gateway both make them."""
