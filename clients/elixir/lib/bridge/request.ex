defmodule Bridge.Request do
  @moduledoc """
  An item whose sender awaits a reply. Any process may answer it, once. If the VM collects it
  unanswered, as when its process crashes, the sender's call fails.
  """
  import Bridge.Call
  alias Bridge.{Native, Value}

  defstruct [:value, :call, :timeout]
  @type t :: %__MODULE__{value: term}

  @doc "Answers with anything that `Bridge.put/3` takes."
  @spec reply(t, term) :: :ok | Bridge.error()
  def reply(%__MODULE__{} = request, value) do
    done(fn ->
      native = Value.to_native(value)
      wait!(deadline(request.timeout), &Native.reply(request.call, native, &1))
    end)
  end

  @doc "Makes the sender's call fail, with this text."
  @spec fail(t, String.t()) :: :ok | Bridge.error()
  def fail(%__MODULE__{} = request, text),
    do: done(fn -> ok!(Native.fail(request.call, text)) end)
end
