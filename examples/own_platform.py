"""A platform for another chip. A real one would name its own device type and call its own library."""

import torch

import rewriter
from rewriter import ops
from rewriter.extend import Backend, Capability, Kernel, Platform, require


def check(x, weight, eps):
    require(x.size(-1) % 8 == 0, "it takes rows of a multiple of 8")


def fused_rms_norm(x, weight, eps):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


class Acme(Platform):
    name = "acme"
    device_type = "privateuseone"

    def capabilities(self):
        return [Capability("driver", True, "1.0")]

    def kernels(self, target):
        return [Kernel("acme_rms_norm", ops.rms_norm, fused_rms_norm, check)]

    def backend(self):
        return Backend("acme", lambda graph, example_inputs: graph.forward)


if __name__ == "__main__":
    rewriter.register_platform(Acme())
    model = rewriter.optimize(torch.nn.RMSNorm(16), platform="acme")
    with torch.no_grad():
        model(torch.randn(2, 16))
    print(rewriter.report(model))
