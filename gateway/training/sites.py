"""The part of a site that must run to give one pipeline's rows."""

from collections.abc import Callable

from gateway.config.settings import Settings
from gateway.core.pipeline import Pipeline
from gateway.core.site import Site
from gateway.errors import ConfigError, located, suggest
from gateway.scoring.slot import Slot
from gateway.training.selection import Selection


def model_name(settings: Settings, pipeline: str) -> str:
    if pipeline not in settings.pipelines:
        users = [name for name, each in settings.pipelines.items() if each.model == pipeline]
        fix = f"Name the pipeline that uses that model: {', '.join(users)}." if users else ""
        raise ConfigError(f"there is no pipeline `{pipeline}`", fix or suggest(pipeline, settings.pipelines))
    if (name := settings.pipelines[pipeline].model) not in settings.models:
        raise ConfigError(f"pipeline `{pipeline}` has no model", "Name one of [models] in its `model`.")
    assert name
    return name


def site_for_training(settings: Settings, name: str, warn: Callable[[str], None]) -> Site:
    """A version that no longer fits the pipeline must not stand in the way of training the next."""
    try:
        return Site(settings)
    except ConfigError as error:
        model = settings.models[name]
        if not model.train:
            raise
        with located(f"models.{name}", str(settings.file)):
            site = Site(settings, {name: Slot(name, None, model.train.output_kinds(model.output_names))})
        warn(f"the model in effect is passed over: {error.cause}")
        return site


def downstream(site: Site, pipeline: Pipeline) -> list[Pipeline]:
    """It, and those that read its rows, at first hand or not."""
    found = {pipeline.name: pipeline}
    for each in site.pipelines.values():
        if found.keys() & tables_read(each):
            found[each.name] = each
    return list(found.values())


def tables_read(pipeline: Pipeline) -> set[str]:
    by_procedure = pipeline.procedure.access.reads if pipeline.procedure else set()
    return {*pipeline.query.sources, *pipeline.query.access.reads, *by_procedure}


def tables_written(pipeline: Pipeline) -> set[str]:
    by_procedure = pipeline.procedure.access.writes if pipeline.procedure else set()
    return {pipeline.name, *by_procedure, *["alarms"] * bool(pipeline.alarms)}


def reduced(site: Site, selection: Selection, tables: set[str]) -> Site:
    """A site that stores the selection's columns and fills `tables`, and does nothing else.

    The stages from the model on run only if something depends on them.
    """
    target = selection.pipeline
    assert target.model
    is_whole = not selection.needed <= {*target.model.offered[target.name], "_n"}
    read, kept = {*tables, *target.query.sources, *target.query.access.reads}, dict[str, Pipeline]()
    if is_whole:
        read.add(target.name)
    while more := [each for each in site.pipelines.values() if each.name not in kept and tables_written(each) & read]:
        kept |= {each.name: each for each in more}
        read.update(*map(tables_read, more))
    pipelines = {
        name: config.model_copy(update={"publish": []})
        for name, config in site.settings.pipelines.items()
        if name in kept or name == target.name
    }
    config, stored = pipelines[target.name], sorted(name for name in selection.needed if not name.startswith("_"))
    if target.name in kept:
        config.columns = list(dict.fromkeys([*target.columns, *stored]))
    else:
        config.model, config.procedure, config.returns, config.reads, config.alarm = None, None, {}, [], []
        config.columns = stored or None
    used = {each.model for each in pipelines.values()}
    models = {
        name: each.model_copy(update={"retrain": None}) for name, each in site.settings.models.items() if name in used
    }
    slots = {name: Slot(name, site.models[name].live, site.models[name].outputs) for name in models}
    return Site(site.settings.model_copy(update={"pipelines": pipelines, "models": models, "drains": {}}), slots)
