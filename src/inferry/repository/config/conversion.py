"""From a config to a description, and back for a model that has no config."""

from inferry.core.tensors import Shape
from inferry.repository.config import completion, schema, tables
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Kind, Message
from inferry.repository.description import Description


def describe(config: Message) -> Description:
    def reshapes(tensors: Message) -> dict[str, Shape]:
        reshaped = (each for each in tensors if each.HasField("reshape"))
        return {each.name: schema.batched(config, each.reshape.shape) for each in reshaped}

    batching = config.dynamic_batching
    queues = (batching.default_queue_policy, *batching.priority_queue_policy.values())
    return Description(
        config.name,
        config.backend or config.platform,
        [tables.input_spec(config, each) for each in config.input],
        [schema.client_spec(config, each) for each in config.output],
        config.max_batch_size,
        reshapes(config.input),
        reshapes(config.output),
        config.platform,
        signature_name=schema.parameters(config).get("TF_SIGNATURE_DEF"),
        instances=sum(group.count for group in config.instance_group),
        queue_size=sum(each.max_queue_size for each in queues),
        is_decoupled=config.model_transaction_policy.decoupled,
        has_sequences=config.HasField("sequence_batching"),
        ragged={each.name for each in config.input if each.allow_ragged_batch},
        batch_inputs=[
            (name, schema.enum_name(each, "kind"), each.source_input[0], schema.datatype(each))
            for each in config.batch_input
            for name in each.target_name
        ],
        scattered={
            x: each.source_input[0] for each in config.batch_output for x in each.target_name
        },
        config=config,
    )


def config_of(model: Description) -> Message:
    """What Triton's clients are shown: its own config, or the one that it would have had."""
    config = model.config or schema.ModelConfig(name=model.name, backend=model.backend)
    if model.device:
        completion.choose_format(config, None, Report(model.name))
        kind = Kind.KIND_GPU if model.device.startswith("cuda") else Kind.KIND_CPU
        config.instance_group.add(name=model.name, count=model.instances, kind=kind)
        if model.signature_name not in (None, "serving_default"):
            config.parameters["TF_SIGNATURE_DEF"].string_value = model.signature_name
    if model.config is None or model.backend == "inferry":
        completion.list_tensors(config, model)
        completion.add_defaults(config)
    return config
