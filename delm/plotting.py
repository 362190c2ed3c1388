"""Pictures of fitted models."""

__all__: list[str] = []
