defmodule Bridge.Call do
  @moduledoc false
  # What every public call does: waiting, errors and telemetry.
  require Logger

  @slice_ms 100
  @most_pause_ms 20

  @doc "Runs `body`, in which `ok!/1` and `refuse/1` may end it with an error."
  def run(body) do
    body.()
  catch
    {__MODULE__, reason} -> {:error, reason}
  end

  @doc "The same, for a body with no result."
  def done(body), do: run(fn -> with _ <- body.(), do: :ok end)

  def ok!({:ok, result}), do: result
  def ok!({:error, code, message, reason}), do: throw({__MODULE__, error(code, message, reason)})

  def refuse(code \\ :bad_request, message), do: ok!({:error, code, message, ""})

  @doc "The native client, and the connection's timeout."
  def client!(connection) do
    case GenServer.call(connection, :client, :infinity) do
      {:ok, client, timeout} -> {client, timeout}
      error -> ok!(error)
    end
  end

  def deadline(:infinity), do: :infinity
  def deadline(timeout) when is_integer(timeout) and timeout >= 0, do: now() + timeout
  def deadline(other), do: refuse("timeout: expected milliseconds, got #{inspect(other)}")

  @doc "Repeats `attempt.(wait_ms)` in slices, between which the process can be killed."
  def wait!(deadline, attempt, pause \\ 1) do
    started = now()

    slice =
      if deadline == :infinity, do: @slice_ms, else: min(max(deadline - started, 0), @slice_ms)

    case attempt.(slice) do
      {:error, code, _, _} when code in [:timed_out, :capacity_exceeded] and slice > 0 ->
        # Binaries that this process no longer uses may be what holds the memory.
        if code == :capacity_exceeded, do: :erlang.garbage_collect()
        if now() - started < slice, do: Process.sleep(pause)
        wait!(deadline, attempt, min(2 * pause, @most_pause_ms))

      result ->
        ok!(result)
    end
  end

  @doc "`started` is in native units. A `fallback` is the reason for a copy."
  def emit(operation, started, %Bridge.Ref{} = ref, fallback \\ nil) do
    if fallback && !:persistent_term.get({__MODULE__, fallback}, false) do
      :persistent_term.put({__MODULE__, fallback}, true)
      Logger.warning("Bridge is copying data that it could not share (#{fallback})")
    end

    metadata = Map.take(ref, [:kind, :device, :dtype, :shape, :ref, :route])

    {name, more} =
      if fallback,
        do: {:fallback, %{operation: operation, reason: fallback}},
        else: {operation, %{}}

    execute(name, started, %{bytes: ref.bytes}, Map.merge(metadata, more))
  end

  def execute(name, started, measurements, metadata) do
    if function_exported?(:telemetry, :execute, 3) do
      elapsed = System.convert_time_unit(System.monotonic_time() - started, :native, :nanosecond)
      measurements = Map.put(measurements, :duration_ms, elapsed / 1.0e6)
      :telemetry.execute([:bridge, :zero_copy, name], measurements, metadata)
    end

    :ok
  end

  defp now, do: System.monotonic_time(:millisecond)

  defp error(code, _, _) when code in [:zero_copy_unavailable, :zero_copy_handle_not_found],
    do: code

  defp error(:timed_out, _, _), do: :timeout
  defp error(:request_failed, message, "failed"), do: {:request_failed, message}

  defp error(code, _, reason)
       when code in [:invalid_zero_copy_kind, :channel_closed, :request_failed],
       do: {code, String.to_atom(reason)}

  defp error(code, message, _), do: {code, message}
end
