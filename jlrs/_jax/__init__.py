"""What jlrs needs of JAX beyond arithmetic: tracing, derivatives, padding, sharding and memory."""
