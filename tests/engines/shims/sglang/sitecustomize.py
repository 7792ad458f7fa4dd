"""Lets SGLang's wheel start on a CPU without its compiled kernels.

Python imports this at the start of every SGLang process, because its folder is on PYTHONPATH.
"""

import importlib.abc
import importlib.machinery
import sys
import types

ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class _Absent(types.ModuleType):
    """Can be imported from; any call is an error."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name[0].isupper():
            return _Meta(name, (), {})
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *a, **k):
        if self.__name__.startswith("torchvision"):  # called at import; no image is ever served
            return
        raise NotImplementedError(f"shim: {self.__name__} was called")


class _Meta(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return name


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        probing = sys._getframe(2).f_code.co_name == "find_spec"  # importlib.util.find_spec: say no
        if (name in ABSENT or name.split(".")[0] in ABSENT) and not probing:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Absent(spec.name)

    def exec_module(self, module):
        if module.__name__ == "sgl_kernel":
            import torch

            name = "sgl_kernel::murmur_hash32_cpu"
            torch.library.define(name, "(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
            torch.library.impl(name, "cpu", _sampling_noise)


def _sampling_noise(seeds, positions, columns):
    """Stands in for the hash from which SGLang draws a seeded request's tokens."""
    import torch

    rows = []
    for pair in zip(seeds.tolist(), positions.tolist(), strict=True):
        generator = torch.Generator().manual_seed(hash(pair) % (1 << 32))
        rows.append(torch.randint(1 << 32, columns.shape, generator=generator))
    return torch.stack(rows)


sys.meta_path.insert(0, _Finder())
