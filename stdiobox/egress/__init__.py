"""What leaves the box: the address policy, the proxy, the swap and the scrubber."""
