"""The built-in stages. Each imports its heavy libraries only once it is built."""
