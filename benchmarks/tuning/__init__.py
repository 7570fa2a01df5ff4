"""Tools that show where time goes, or what a change did to it."""
