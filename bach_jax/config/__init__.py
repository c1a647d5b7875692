"""Settings, and how config files and overrides set them."""

from bach_jax.config.loading import base_config, load_config

__all__ = ["base_config", "load_config"]
