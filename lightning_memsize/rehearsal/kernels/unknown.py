"""The ops whose kernels take memory that no rule counts, so that the report can name them."""

import re

from lightning_memsize.records.notes import Omission
from lightning_memsize.records.target import Target

# Parts of torch, whose ops allocate nothing but their outputs, and torchvision's ops for detection, likewise.
_KNOWN = re.compile(
    r"(prims?|profiler|fsdp|streams|_?c10d\w*|_dtensor)::.*|torchvision::(nms|_?(ps_)?roi_(align|pool)(_backward)?)"
)
_FACTORISATIONS = (
    r"_?linalg_(cholesky_ex|det|eig|eigh|eigvals|householder_product|inv_ex|ldl_factor_ex|ldl_solve|lstsq|lu"
    r"|lu_factor_ex|lu_solve|matrix_exp|matrix_sqrth|pinv|polar|qr|slogdet|solve_ex|solve_triangular|svd)"
    r"|_?cholesky(_inverse|_solve|_solve_helper)?|geqrf|ormqr|triangular_solve"
)
_LIBRARIES = {"cuFFT": re.compile(r"_fft_(r2c|c2r|c2c)"), "cuSOLVER": re.compile(_FACTORISATIONS)}


def is_unknown(name: str) -> bool:
    return "::" in name and not _KNOWN.fullmatch(name.partition(".")[0])


def omission_for(name: str, target: Target) -> Omission | None:
    """`name` is as rules give it: "mm", "sum.dim_IntList" or "namespace::name"."""
    name = name.partition(".")[0]
    if is_unknown(name):
        return Omission("unknown_op", name)
    libraries = (library for library, ops in _LIBRARIES.items() if target.gpu and ops.fullmatch(name))
    return next((Omission("library_workspace", library) for library in libraries), None)
