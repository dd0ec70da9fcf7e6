"""The backward and forward recursions, and what they give for a fixed policy."""
