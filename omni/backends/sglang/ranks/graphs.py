"""What SGLang's decode graphs record of the plugin, so that a replay reads and steers with no Python."""

from collections.abc import Sequence
from typing import Any, cast

from omni.kernels import kernels_for, plain
from omni.kernels.interface import AcceleratorKernels
from omni.program.executor import Executor, StepEdits
from omni.program.sites import Site, steered
from omni.program.store import Store
from omni.runner.graph_tables import SteeringTable
from omni.runner.torch_device import TorchDevice


class GraphSites:
    """Every graph copies each listed site into one fixed store, after steering it from one fixed table."""

    def __init__(self, device: TorchDevice, sites: Sequence[Site], max_rows: int, width: int, dtype: Any) -> None:
        steer = plain.steer
        if device.location.type == "cuda":
            steer = cast(AcceleratorKernels, kernels_for(device.location, dtype)).steer
        memory = device.empty((max_rows * sum(len(site.planes(width)) for site in sites), width), dtype)
        self.store = Store.of_whole_sites(device, sites, max_rows, memory)
        self._table = SteeringTable(steer, device, sites, max_rows)
        self._stages = {steered(site).name for site in sites}
        self.executor = Executor(self.store, {stage: self._table.editor(stage) for stage in self._stages})

    def load(self, read: set[str], edits: StepEdits) -> bool:
        """False if the step needs more than a graph can do."""
        return read <= self.store.sites.keys() and edits.stages <= self._stages and self._table.load(edits)
