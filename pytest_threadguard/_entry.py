"""The entry point. It only names the plugin, so that every way of loading registers it once."""

pytest_plugins = ["pytest_threadguard.plugin"]
