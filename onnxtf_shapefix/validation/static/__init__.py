"""What the static formats add to validation: probes around each signature, the leave to pad, and a decoding loop."""
