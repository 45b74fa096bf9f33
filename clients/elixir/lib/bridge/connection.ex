defmodule Bridge.Connection do
  @moduledoc false
  # Owns the native client, and makes a new one when its worker has gone. Callers only fetch it from
  # here, so no transfer waits for another.
  use GenServer

  alias Bridge.Native

  @impl true
  def init(options), do: {:ok, {options, nil}}

  @impl true
  def handle_call(:client, _from, {options, client}) do
    case if(client && Native.connected?(client) == {:ok, true},
           do: {:ok, client},
           else: connect(options)
         ) do
      {:ok, client} -> {:reply, {:ok, client, options[:timeout]}, {options, client}}
      error -> {:reply, error, {options, nil}}
    end
  end

  @impl true
  def format_status(_reason, [_dictionary, {options, client}]),
    do: {Keyword.delete(options, :client_key), client}

  defp connect(options) do
    Native.connect(
      options[:endpoint],
      if(options[:timeout] == :infinity, do: -1, else: max(options[:timeout], 1)),
      options[:enabled],
      options[:allow_fallback],
      options[:strict],
      options[:client_key],
      options[:worker_key]
    )
  end
end
