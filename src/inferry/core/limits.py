"""Limits on what a request may ask for. `docs/limits.md` lists them for users."""

BODY_BYTES = 16 << 20
HEAD_BYTES = 64 << 10  # of an HTTP request, or a gRPC call's metadata
HEADER_BLOCK_BYTES = 256 << 10  # of metadata that is read only to be refused
CLIENT_SECONDS = 60  # to send a head, to send a body, or to read something
IDLE_SECONDS = 75  # longer than the 60 for which load balancers commonly keep an idle connection
CONNECTIONS = 1 << 15
METRICS_CONNECTIONS = 64  # beyond those
LOG_BYTES = 4 << 20  # that wait to be written
JSON_DEPTH = 128
JSON_PARTS = 1_100_000  # lists, objects and strings: enough for the pixels of 1024 x 1024
# Longer text is refused without being tokenized. A long context raises this in proportion.
PROMPT_CHARACTERS = 1 << 20
CHARACTERS_PER_CONTEXT_TOKEN = 16
CHOICES = 128
BEAMS = 64
STOP_STRINGS = 16
STOP_CHARACTERS = 256
TOP_LOGPROBS = 20
LOGIT_BIASES = 1024
MESSAGES = 1 << 16
TOOLS = 256
TOOL_CALLS = 32  # in one answer
TOOL_PARAMETERS = 256  # of a tool whose arguments aren't written as JSON
GRAMMAR_CHARACTERS = 1 << 20  # of a schema, a pattern or choices, or of all the tools together
RULE_CHARACTERS = 1 << 15  # of Lark or GBNF, whose cost can grow faster than their length
GRAMMARS = 64  # that a model keeps compiled
STORED_RESPONSES = 4096
STORED_RESPONSE_BYTES = 64 << 20

REDIS_MESSAGE_BYTES = 64 << 20
REDIS_CALL_SECONDS = 60  # for a call with no timeout of its own
REDIS_LONGEST_CALL_SECONDS = 86400
REDIS_ANSWER_SECONDS = 60  # for which an answer lies unread
TEXTS = 16384  # in one HTTP request to an encoder
TAGGED_CHARACTERS = 4 << 20  # of all the texts that one call tags
LABELS = 1024
TEMPLATE_CHARACTERS = 1024
UTC_TOKENS = 4096

SPOOL_BACKLOG = 1_000_000  # the waiting requests that a server keeps in order
ROW_CHARACTERS = 2 << 20  # of a file that `inferry run` reads
JSON_FILE_CHARACTERS = 256 << 20  # of one that is a single list
ROWS_IN_FLIGHT = 256
COLUMNS = 2048
HEADER_LINES = 50  # within which a table's header must stand

TENSOR_BODY_BYTES = 64 << 20
GRPC_MESSAGE_BYTES = 2**31 - 1
GRPC_FIELDS = 1 << 15  # of a message and those in it, but for the values of its tensors
GRPC_STREAMS = 8192  # on one connection
GRPC_STREAM_REQUESTS = 1 << 16
SEQUENCE_SEATS = 1 << 16  # on one instance
TENSOR_ELEMENTS = 2**31 - 1
TENSOR_STRINGS = 1 << 20
TENSOR_DEPTH = 32  # in JSON
REQUEST_PIECES = 4096  # the batches into which one request may be split
TENSOR_QUEUE = 8192
UNREAD_BYTES = 256 << 20  # of one stream's responses
SHARED_REGIONS = 4096
CONFIG_BYTES = 1 << 20
LABEL_BYTES = 64 << 20
INSTANCES = 1024
CUSTOM_METRICS = 1 << 16
RUNTIME_SECONDS = 3600  # for one load or call in a backend's own process
FORM_FIELDS = 256
FORM_HEAD_BYTES = 2048  # of one field
