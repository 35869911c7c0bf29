"""Small stdio programs that run outside the daemon. Pure Python, so that they ship as a zipapp."""
