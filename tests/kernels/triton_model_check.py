"""A whole model through `CudaKernels`. Apart from the other checks because transformers is slow to import."""

import torch

from omni.checkpoint import Checkpoint
from omni.kernels.cuda import CudaKernels
from omni.models import load_model
from omni.program.sites import layer_site
from tests.kernels.triton_checks import make_batch
from tests.tiny_models import Reference, assert_rows_match, save_tiny_model


class Recorder(dict):
    sites = edited = ()

    def visit(self, site, rows):
        self[site] = rows.to("cpu", copy=True)
        return rows


def check_qwen3(device, folder, kernels=None):
    reference = Reference(save_tiny_model("qwen3", folder, num_hidden_layers=2))
    kernels = kernels or CudaKernels(torch.device(device), torch.float32)
    decoder = load_model(
        Checkpoint.open(folder), kernels, dummy=False, trust_remote_code=False, max_model_len=None
    ).decoder
    decoder.allocate_cache(4)
    prompts, tables = [list(b"Every position once"), list(b"in order")], [[3, 0], [1, 2]]
    expected = [list(reference.states(prompt).values()) for prompt in prompts]

    # Two prefills; a decode beside a prefill's second chunk; two decodes.
    for sequences in ([(0, 17), (0, 3)], [(17, 1), (3, 4)], [(18, 1), (7, 1)]):
        places = [(index, cached + row) for index, (cached, rows) in enumerate(sequences) for row in range(rows)]
        token_ids = torch.tensor([prompts[index][position] for index, position in places], dtype=torch.int32)
        states = Recorder()
        decoder.forward(decoder.embed(token_ids.to(device)), make_batch(sequences, tables, device), states)
        for layer in range(decoder.num_layers + 2):
            assert_rows_match(
                states[layer_site(layer)], [expected[index][layer][position] for index, position in places]
            )
