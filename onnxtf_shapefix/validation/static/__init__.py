"""What the static formats add to validation: probes around each signature, and a decoding loop."""
