"""Other libraries' interfaces and files, over a client of our server."""
