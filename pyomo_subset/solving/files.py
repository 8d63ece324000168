"""Export a model to an LP, MPS or NL file."""

import io
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.gdp import Disjunction
from pyomo.repn.plugins.nl_writer import NLWriter

from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.runtime.atomic_file import write_atomically
from pyomo_subset.solving.reformulation.copying import ModelCopier

_SUPPORTED_SUFFIXES = (".lp", ".mps", ".nl")
_MAX_NAME_LENGTH = 60


def export(
    model: BlockData, path: str | os.PathLike[str], *, overwrite: bool = False
) -> dict[str, str]:
    """Write `model` without reformulation, in the format given by the suffix of `path`.

    Names in the file are numbered and hold only ASCII letters, digits and underscores, so no
    name in the data can be read as part of the model.

    Args:
        model: A concrete model with one active objective.
        path: A path that ends in `.lp`, `.mps` or `.nl`.
        overwrite: Whether to replace an existing file.

    Returns:
        Each variable's name in the model, by its name in the file. An NL file names its
        variables by index: `v0`, `v1` and so on.

    Examples:
        >>> import tempfile
        >>> import pyomo.environ as pyo
        >>> from pyomo_subset.solving import export
        >>> model = pyo.ConcreteModel()
        >>> model.x = pyo.Var(bounds=(0, 1))
        >>> model.objective = pyo.Objective(expr=model.x)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     export(model, f"{directory}/model.nl")
        {'v0': 'x'}
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in _SUPPORTED_SUFFIXES:
        raise ValueError(f"Unknown file format of {path.name!r}; use the suffix .lp, .mps or .nl.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass overwrite=True to replace it.")
    copier = _copy_without_names(model)
    names = {id(copy): variable.name for variable, copy in copier.copies.values()}
    if suffix == ".nl":
        text, names_by_label = _format_nl(copier.target, names)
    else:
        text, names_by_label = _format_lp_or_mps(copier, names, suffix)
    write_atomically(path, text.encode("ascii"))
    return names_by_label


def _copy_without_names(model: BlockData) -> ModelCopier:
    """Return a copy without user-defined names: Pyomo writes even the model's name to the file."""
    for disjunction in model.component_data_objects(Disjunction, active=True):
        raise UnsupportedModelError(
            f"{disjunction.name} is a Disjunction, which no file format holds. Apply "
            "TransformationFactory('gdp.bigm') or 'gdp.hull' first."
        )
    objectives = list(model.component_data_objects(pyo.Objective, active=True))
    if len(objectives) != 1:
        raise ValueError(f"The model has {len(objectives)} active objectives; a file needs one.")
    copier = ModelCopier(pyo.ConcreteModel(name="pyomo_subset"))
    copier.add_block(model)
    body = copier.walk_expression(objectives[0].expr)
    copier.target.objective = pyo.Objective(expr=body, sense=objectives[0].sense)
    copier.labels[id(copier.target.objective)] = objectives[0].name
    return copier


def _format_nl(model: BlockData, names: dict[int, str]) -> tuple[str, dict[str, str]]:
    stream = io.StringIO()
    writer_info = NLWriter().write(model, stream, linear_presolve=False, scale_model=False)
    return stream.getvalue(), {f"v{i}": names[id(v)] for i, v in enumerate(writer_info.variables)}


def _format_lp_or_mps(
    copier: ModelCopier, names: dict[int, str], suffix: str
) -> tuple[str, dict[str, str]]:
    model = copier.target
    for component in [*model.rows.values(), model.objective]:
        body = component.expr if component is model.objective else component.body
        if pyo.polynomial_degree(body) not in (0, 1, 2):
            raise UnsupportedModelError(
                f"{copier.labels[id(component)]} is nonlinear, which {suffix} files do not "
                "support. Write a .nl file; or, for least squares, use the default formulation "
                "with `loss` as the objective."
            )
    assigned_labels: dict[int, str] = {}

    def assign_label(component: Any) -> str:
        name = names.get(id(component)) or copier.labels.get(id(component), "")
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:_MAX_NAME_LENGTH]
        return assigned_labels.setdefault(id(component), f"n{len(assigned_labels)}_{stem}")

    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_path = Path(temporary_directory, "model" + suffix)
        model.write(str(temporary_path), io_options={"labeler": assign_label})
        text = temporary_path.read_text(encoding="ascii")
    text = text.replace(" ^ 2", "^2") if suffix == ".lp" else _merge_sos_sections(text)
    return text, {
        assigned_labels[key]: name for key, name in names.items() if key in assigned_labels
    }


def _merge_sos_sections(text: str) -> str:
    """Merge the SOS sections: Pyomo writes one per set, which MPS readers reject."""
    before, section_header, after = text.partition("\nSOS\n")
    return before + section_header + after.replace("\nSOS\n", "\n")
