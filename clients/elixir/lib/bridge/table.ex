defmodule Bridge.Table do
  @moduledoc "Arrow data as one IPC stream, as Explorer's `dump_ipc_stream` and `load_ipc_stream` have it."

  @enforce_keys [:data]
  defstruct [:data, form: :table]

  @type t :: %__MODULE__{data: binary, form: :table | :array | :chunked_array}
end
