defmodule Bridge do
  @moduledoc """
  Hands tensors and Arrow data to other processes, in any language, and reads theirs with no copy.

      children = [{Bridge, name: MyApp.Bridge, endpoint: "/run/bridge/main"}]

      {:ok, ref} = Bridge.to_dlpack(MyApp.Bridge, data, dtype: :f32, shape: {2, 3})
      {:ok, data} = Bridge.from_dlpack(MyApp.Bridge, ref)
      :ok = Bridge.close(MyApp.Bridge, ref)

  An import is a binary over the worker's memory, which stays allocated until the VM has collected
  that binary and every part of it. Times are in milliseconds, or `:infinity`.
  """
  import Bridge.Call
  alias Bridge.{Native, Ref, Table, Tensor, Value, WithNx}

  @type connection :: GenServer.server()
  @type error ::
          {:error,
           :zero_copy_handle_not_found
           | :zero_copy_unavailable
           | :timeout
           | {:invalid_zero_copy_kind, :dlpack | :arrow | :tree}
           | {:channel_closed, :finished | :deleted | :closed | :lapsed}
           | {:request_failed, :died | :dropped | :discarded | String.t()}
           | {code :: atom, message :: String.t()}}

  @settings [:name, :endpoint, :client_key, :worker_key] ++
              [timeout: 30_000, enabled: true, allow_fallback: true, strict: false]
  @export_options [:owner, :metadata, :name, :ttl, :timeout]
  @described [:device, :dtype, :shape | @export_options]

  @doc """
  Starts a connection. It reaches its worker on first use, and again if that one has gone.

    * `:name` registers it.
    * `:endpoint` is by default `$BRIDGE_ENDPOINT`, or else this user's default worker's.
    * `:timeout` is the longest that a call waits, by default 30 seconds.
    * `:enabled`, `:allow_fallback` and `:strict` are the settings of those names.
    * `:client_key` and `:worker_key` are CURVE keys for TCP, as Z85 text.
  """
  @spec start_link(keyword) :: GenServer.on_start()
  def start_link(options \\ []) do
    options = Keyword.validate!(options, @settings)

    with deadline when not is_tuple(deadline) <- run(fn -> deadline(options[:timeout]) end),
         do: GenServer.start_link(Bridge.Connection, options, Keyword.take(options, [:name]))
  end

  @doc false
  def child_spec(options),
    do: %{id: options[:name] || __MODULE__, start: {__MODULE__, :start_link, [options]}}

  @doc """
  Exports a binary as a tensor, copying it once unless it is an import.

  It takes `:dtype` (by default bytes), `:shape` (by default flat), `:device` (only `:cpu`), and the
  options of `put/3`.
  """
  @spec to_dlpack(connection, binary, keyword) :: {:ok, Ref.t()} | error
  def to_dlpack(connection, data, options \\ []) do
    options = Keyword.validate!(options, @described)

    export(
      connection,
      %Tensor{data: data, dtype: options[:dtype], shape: options[:shape]},
      options
    )
  end

  @doc "Exports an Arrow IPC stream, which has its own types and shape. Otherwise as `to_dlpack/3`."
  @spec to_arrow(connection, binary, keyword) :: {:ok, Ref.t()} | error
  def to_arrow(connection, data, options \\ []) do
    export(connection, %Table{data: data}, Keyword.validate!(options, @described))
  end

  @doc """
  Exports an `Nx.Tensor`, a `Bridge.Tensor`, a `Bridge.Table`, or containers of them and of plain
  values.

  Atoms become strings, but for `nil`, booleans, `:nan`, `:infinity` and `:neg_infinity`. It takes
  `:owner`, `:metadata` (a map of JSON values), `:name`, `:ttl` and `:timeout`.
  """
  @spec put(connection, term, keyword) :: {:ok, Ref.t()} | error
  def put(connection, value, options \\ []) do
    export(connection, value, Keyword.validate!(options, @export_options))
  end

  @doc """
  Imports a tensor's bytes, in row-major order.

  `take: true` also closes the handle, and `copy: true` gives an ordinary binary.
  """
  @spec from_dlpack(connection, Ref.like(), keyword) :: {:ok, binary} | error
  def from_dlpack(connection, ref, options \\ []) do
    with {:ok, tensor} <- fetch(connection, ref, :dlpack, :none, options), do: {:ok, tensor.data}
  end

  @doc "Imports an Arrow IPC stream. Otherwise as `from_dlpack/3`."
  @spec from_arrow(connection, Ref.like(), keyword) :: {:ok, binary} | error
  def from_arrow(connection, ref, options \\ []) do
    with {:ok, table} <- fetch(connection, ref, :arrow, :none, options), do: {:ok, table.data}
  end

  @doc """
  Imports any handle, as `put/3` takes it. It has the options of `from_dlpack/3`, and `:framework`.

  A tensor that came from Nx is an `Nx.Tensor` again, and any other is a `Bridge.Tensor`. With
  `framework: :nx` they are all of the first kind, and with `framework: :none` of the second.
  """
  @spec get(connection, Ref.like(), keyword) :: {:ok, term} | error
  def get(connection, ref, options \\ []) do
    fetch(connection, ref, nil, options[:framework], Keyword.delete(options, :framework))
  end

  @doc "Closes a handle for everyone. Its imports stay valid. An unknown or closed one is fine."
  @spec close(connection, Ref.like()) :: :ok | error
  def close(connection, ref) do
    run(fn ->
      {started, {client, _}, id} = {System.monotonic_time(), client!(connection), Ref.id!(ref)}
      ok!(Native.close(client, id))
      execute(:close, started, %{}, %{ref: id})
    end)
  end

  @doc "Waits until a handle other than `:newer_than` has the name. It takes `:timeout`."
  @spec lookup(connection, String.t(), keyword) :: {:ok, Ref.t()} | error
  def lookup(connection, name, options \\ []) do
    run(fn ->
      {client, timeout} = client!(connection)
      options = Keyword.validate!(options, [:newer_than, timeout: timeout])
      old = options[:newer_than] && Ref.id!(options[:newer_than])

      found =
        wait!(deadline(options[:timeout]), &Native.lookup(client, Value.text(name), old, &1))

      {:ok, Value.ref(found)}
    end)
  end

  defp export(connection, value, options) do
    run(fn ->
      started = System.monotonic_time()
      if options[:device] not in [nil, :cpu, "cpu"], do: refuse(:zero_copy_unavailable, "")
      {client, timeout} = client!(connection)
      native = Value.to_native(value, options)

      ref =
        Value.ref(wait!(deadline(options[:timeout] || timeout), &Native.put(client, native, &1)))

      emit(:export, started, ref, if(ref.route == :inline, do: :inline))
      {:ok, ref}
    end)
  end

  defp fetch(connection, ref, kind, choice, options) do
    options = Keyword.validate!(options, take: false, copy: false)

    run(fn ->
      {started, {client, _}} = {System.monotonic_time(), client!(connection)}
      choice = WithNx.choice!(choice)
      found = ok!(Native.get(client, Ref.id!(ref), kind, options[:take], options[:copy]))
      {:ok, Value.from_native(found, started, choice)}
    end)
  end
end
