"""Deferred calls, which go through the providers' batch APIs at half price.

A deferred call is stored, and its step snoozes. Each batch has a run of its own, which submits it as
an effect, and then settles its calls and wakes their steps.
"""
