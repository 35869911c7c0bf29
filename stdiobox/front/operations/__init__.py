"""The operations listener: metrics and live events."""
