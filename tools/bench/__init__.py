"""`make bench`: the box beside its peers, with the same child, in alternating rounds."""
