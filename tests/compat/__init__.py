"""What each release promised: its public surface, and the files that it wrote.

The tests in this folder are for release b8936ee (0.1). Those in v0_2/ are for what release 14ec6ac (0.2) added. The
files that a release wrote are in the folder named after its commit.

These tests use only what docs/formats.md calls public, so they pass unchanged on their release and on every later one.
They fail when something is removed or changed, and let additions through.
"""
