"""The parameters that several routes take."""

from typing import Annotated

from fastapi import Path, Query

Texts = list[str] | None
By = Annotated[Texts, Query(description="Keys to group by, such as team,day.", examples=[["team,day"]])]
Where = Annotated[Texts, Query(description="KEY=GLOB or KEY!=GLOB. Repeatable.", examples=[["gpu_model=*H100*"]])]
Team = Annotated[str | None, Query(description="Only this team, by its exact name.")]
Department = Annotated[str | None, Query(description="Only this department and those under it, by its exact name.")]
Cluster = Annotated[str | None, Query(description="Where the name is in several clusters.")]
Workload = Annotated[str, Query(description="[namespace/]name, a uid, a job id or an owner's name.")]
Month = Annotated[str, Path(examples=["2026-11"])]
