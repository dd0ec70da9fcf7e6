"""The adversary who picks the chain, and policies that withstand it."""
