from pathlib import Path
from typing import Any

import click

from probe_rt.cli.options import PATH, device_option, example, group_option, json_option, table_argument, threads_option
from probe_rt.cli.terminal import format_json
from probe_rt.io.readers import RowReader
from probe_rt.training import distillation_config as defaults


@click.command("distill", epilog=example("distill answers.jsonl --judge refusal -o fast-refusal"))
@table_argument()
@click.option(
    "--judge",
    "teacher",
    required=True,
    metavar="J",
    help="The teacher: a starter's name, a judge directory or a packed .onnx file.",
)
@click.option("-o", "--output", "output_directory", type=PATH, required=True, help="The judge directory to write.")
@click.option(
    "--backbone",
    metavar="ID_OR_DIR",
    help=f"The model to fine-tune: a hub id or a checkpoint.  [default: {defaults.DEFAULT_STUDENT}, or "
    f"{defaults.ENTAILMENT_STUDENT} for rows with a source]",
)
@click.option(
    "--max-depth",
    type=click.IntRange(1),
    help="The number of layers to keep.  [default: all of an encoder, two thirds of a decoder]",
)
@click.option(
    "--epochs",
    type=click.IntRange(1),
    help=f"The number of epochs.  [default: {defaults.MIN_EPOCHS} to {defaults.MAX_EPOCHS}, more for fewer rows]",
)
@click.option(
    "--learning-rate",
    type=click.FloatRange(0, min_open=True),
    default=defaults.DEFAULT_LEARNING_RATE,
    show_default=True,
    help="The peak learning rate of AdamW.",
)
@click.option(
    "--label-weight",
    type=click.FloatRange(0, 1),
    default=defaults.DEFAULT_LABEL_WEIGHT,
    show_default=True,
    help="The weight of a row's true label in its target. The teacher's score has the rest.",
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="The seed of the split and the tuning."
)
@click.option(
    "--save-checkpoint",
    "checkpoint_directory",
    type=PATH,
    metavar="DIR",
    help="Also write the tuned backbone here, as a transformers checkpoint.",
)
@group_option
@threads_option
@device_option
@json_option
def command(table: RowReader, teacher: str, output_directory: Path, *, as_json: bool, **options: Any) -> None:
    """Train a smaller, faster judge on a teacher's scores for ROWS, and on any true labels that they have."""
    from probe_rt.cli.main import render_parameters
    from probe_rt.training.distillation import distill_judge

    student = distill_judge(table, teacher, output_directory=output_directory, **options)
    click.echo(f"Wrote {output_directory}.", err=True)
    click.echo(format_json(student.report) if as_json else render_parameters(str(student.report), command))
