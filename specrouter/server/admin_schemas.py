"""The bodies of the operator's routes."""

from pydantic import BaseModel, ConfigDict, Field

from specrouter.server.apis.bodies import Body, SpeculationField


class PinBody(Body):
    speculation: SpeculationField


class _Changes(BaseModel):
    """A misspelt field is refused: the operator would believe that it had taken effect."""

    model_config = ConfigDict(extra="forbid", strict=True)


class RolloutBody(_Changes):
    share: float | None = Field(None, description="Of requests, from 0 to 1, that speculate.")
    audit: float | None = Field(None, description="The share of those that are decoded again.")
    guard: bool | None = Field(None, description="Whether a red zone sets the share to 0.")


class ThresholdsBody(_Changes):
    green_acceptance: float | None = None
    green_speedup: float | None = None
    red_acceptance: float | None = None
    red_speedup: float | None = None
    drift: float | None = None
