"""The container back end. Importing anything here loads the Docker SDK, so callers do it lazily."""
