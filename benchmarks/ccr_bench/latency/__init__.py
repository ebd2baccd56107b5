"""Timing a bundle beside what a user could run instead."""
