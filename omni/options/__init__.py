"""The options of a request that choose its tokens."""
