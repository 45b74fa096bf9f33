defmodule Bridge.Channel do
  @moduledoc """
  A bounded queue between processes in any language, of anything that `Bridge.put/3` takes.

  Any process may use it. It is open until `close/1`, until no process has it, or until its
  connection ends. Each wait takes `:timeout`, by default the connection's.
  """
  import Bridge.Call
  alias Bridge.{Native, Request, Value}

  defstruct [:name, :native, :client, :timeout]
  @opaque t :: %__MODULE__{}

  @doc "Takes `:depth`, `:overflow` (`:block` or `:drop_oldest`) and `:group`."
  @spec open(Bridge.connection(), String.t(), keyword) :: {:ok, t} | Bridge.error()
  def open(connection, name, options \\ []) do
    options = Keyword.validate!(options, [:depth, :overflow, :group])

    run(fn ->
      {client, timeout} = client!(connection)
      depth = options[:depth]
      if depth && depth not in 1..65_536, do: refuse("depth: expected 1 to 65536 items")

      [name, group, overflow] =
        Enum.map([name, options[:group], options[:overflow]], &Value.text/1)

      native = ok!(Native.open(client, name, group, depth || 0, overflow))
      {:ok, %__MODULE__{name: name, native: native, client: client, timeout: timeout}}
    end)
  end

  @doc "Waits while the channel is full."
  @spec send(t, term, keyword) :: :ok | Bridge.error()
  def send(channel, value, options \\ []), do: enqueue(channel, value, options, false)

  @doc "Sends `value` to a receiver that serves requests, and gives its reply."
  @spec request(t, term, keyword) :: {:ok, term} | Bridge.error()
  def request(channel, value, options \\ []), do: enqueue(channel, value, options, true)

  @doc "The oldest item. Once the channel is finished and drained, `{:error, {:channel_closed, :finished}}`."
  @spec recv(t, keyword) :: {:ok, term} | Bridge.error()
  def recv(channel, options \\ []) do
    run(fn ->
      started = System.monotonic_time()
      found = wait!(deadline(channel, options), &Native.next(channel.native, &1))
      {:ok, Value.from_native(found, started)}
    end)
  end

  @doc "The oldest item, as a `Bridge.Request` to answer."
  @spec next_request(t, keyword) :: {:ok, Request.t()} | Bridge.error()
  def next_request(channel, options \\ []) do
    run(fn ->
      started = System.monotonic_time()
      {found, call} = wait!(deadline(channel, options), &Native.serve(channel.native, &1))
      request = %Request{call: call, timeout: channel.timeout}

      case run(fn -> {:ok, Value.from_native(found, started)} end) do
        {:ok, value} -> {:ok, %{request | value: value}}
        error -> with _ <- Request.fail(request, "the receiver could not open it"), do: error
      end
    end)
  end

  @doc "Each item, waiting for ever, until the channel is finished and drained. Raises on an error."
  @spec stream(t) :: Enumerable.t()
  def stream(channel), do: until_finished(fn -> recv(channel, timeout: :infinity) end)

  @doc "The same, as requests."
  @spec requests(t) :: Enumerable.t()
  def requests(channel), do: until_finished(fn -> next_request(channel, timeout: :infinity) end)

  @doc "Waits until that many groups have a receiver."
  @spec await_groups(t, 0..64, keyword) :: :ok | Bridge.error()
  def await_groups(channel, count, options \\ []) when count in 0..64 do
    done(fn ->
      wait!(deadline(channel, options), &Native.await_groups(channel.native, count, &1))
    end)
  end

  @doc "Refuses further items from every sender."
  @spec finish(t) :: :ok | Bridge.error()
  def finish(channel), do: done(fn -> ok!(Native.finish(channel.native)) end)

  @doc "Discards the channel and its items, for everyone."
  @spec delete(t) :: :ok | Bridge.error()
  def delete(channel), do: done(fn -> ok!(Native.delete(channel.native)) end)

  @doc "Stops using it. The channel goes on for the others."
  @spec close(t) :: :ok
  def close(channel), do: done(fn -> ok!(Native.leave(channel.native)) end)

  defp deadline(channel, options) do
    deadline(Keyword.validate!(options, timeout: channel.timeout)[:timeout])
  end

  defp enqueue(channel, value, options, as_request) do
    run(fn ->
      {started, deadline} = {System.monotonic_time(), deadline(channel, options)}
      native = Value.to_native(value)
      message = wait!(deadline, &Native.prepare(channel.client, native, &1))

      try do
        wait!(deadline, &Native.enqueue(message, channel.native, as_request, &1))
        bytes = IO.iodata_length(elem(native, 1))
        execute(:send, started, %{bytes: bytes}, %{kind: elem(native, 0), channel: channel.name})

        if as_request,
          do: {:ok, Value.from_native(wait!(deadline, &Native.await(message, &1)), started)},
          else: :ok
      after
        Native.discard(message)
      end
    end)
  end

  defp until_finished(next) do
    Stream.unfold(nil, fn nil ->
      case next.() do
        {:ok, item} -> {item, nil}
        {:error, {:channel_closed, reason}} when reason in [:finished, :closed] -> nil
        {:error, reason} -> raise "Bridge could not receive: #{inspect(reason)}"
      end
    end)
  end
end
