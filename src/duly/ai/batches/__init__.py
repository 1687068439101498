"""Deferred calls, which go through the providers' batch APIs at half price."""
