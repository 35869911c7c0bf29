"""Arguments, output and exit codes; wires the other rooms together."""
