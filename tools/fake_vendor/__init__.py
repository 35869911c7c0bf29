"""A vendor on loopback that counts what it is asked, its CLI, and the provider that holds that CLI."""

from tools.fake_vendor.vendor import FakeVendor, write_provider

__all__ = ["FakeVendor", "write_provider"]
