defmodule BridgeTest do
  use ExUnit.Case
  alias Bridge.{Channel, Ref, Request, Table, Tensor}

  defp unique, do: "test-#{System.os_time()}"
  defp connect(options), do: start_supervised!({Bridge, options}, id: make_ref())

  for {route, enabled} <- [staged: true, inline: false] do
    describe "#{route}:" do
      setup do: [conn: connect(enabled: unquote(enabled))]

      test "a tensor goes out, comes back and is closed", %{conn: conn} do
        data = :binary.copy(<<1.5::float-32-native>>, 600)

        options = [
          dtype: {:f, 32},
          shape: {2, 300},
          device: :cpu,
          owner: :me,
          metadata: %{a: [-1]}
        ]

        {:ok, ref} = Bridge.to_dlpack(conn, data, options)

        assert %Ref{kind: :dlpack, device: :cpu, dtype: "float32", shape: [2, 300]} = ref

        assert %Ref{owner: "me", metadata: %{"a" => [-1]}, bytes: 2400, route: unquote(route)} =
                 ref

        assert Ref.from_map(Ref.to_map(ref)) == ref

        for like <- [ref, Ref.to_map(ref), Map.from_struct(ref), ref.ref],
            copy <- [true, false] do
          assert Bridge.from_dlpack(conn, like, copy: copy) == {:ok, data}
        end

        assert Bridge.from_arrow(conn, ref) == {:error, {:invalid_zero_copy_kind, :dlpack}}
        {:ok, kept} = Bridge.from_dlpack(conn, ref)
        assert {Bridge.close(conn, ref), Bridge.close(conn, ref)} == {:ok, :ok}
        assert Bridge.from_dlpack(conn, ref) == {:error, :zero_copy_handle_not_found}
        assert kept == data
      end

      test "bad input names its cause", %{conn: conn} do
        for {options, code, text} <- [
              {[shape: [3]], :bad_request, "take 3 bytes, not 2"},
              {[shape: [-2]], :bad_request, "zero or more"},
              {[shape: "2"], :bad_request, "list"},
              {[dtype: :object], :unsupported_type, "object"},
              {[metadata: %{a: <<255>>}], :bad_request, "JSON"},
              {[metadata: %{1 => 2}], :bad_request, "keys"},
              {[metadata: %{a: self()}], :bad_request, "plain value"},
              {[name: "a\0b"], :bad_request, "zero byte"},
              {[owner: <<0xED, 0xA0, 0x80>>], :bad_request, "UTF-8"},
              {[ttl: -1], :bad_request, "ttl"}
            ] do
          assert {:error, {^code, message}} = Bridge.to_dlpack(conn, "ab", options)
          assert message =~ text
        end

        assert Bridge.to_dlpack(conn, "ab", device: :cuda) == {:error, :zero_copy_unavailable}
        assert {:error, {:unsupported_type, _}} = Bridge.put(conn, [self()])
        assert {:error, {:bad_request, _}} = Bridge.put(conn, [%Tensor{data: "a", shape: [2]}])
      end

      test "trees", %{conn: conn} do
        tensor = %Tensor{data: "abcd", dtype: "int16", shape: [2, 1]}

        plain = [
          nil,
          true,
          1.5,
          :nan,
          "é",
          <<255>>,
          -200,
          2 ** 64 - 1,
          -(2 ** 70),
          {},
          %{1 => []}
        ]

        tree = %{"x" => {tensor, %Table{data: "t", form: :array}, tensor}, "plain" => plain}
        {:ok, ref} = Bridge.put(conn, tree)
        assert Bridge.get(conn, ref, take: true) == {:ok, tree}
      end

      test "names", %{conn: conn} do
        assert Bridge.lookup(conn, name = unique(), timeout: 0) == {:error, :timeout}
        {:ok, first} = Bridge.put(conn, 1, name: name)
        waiting = Task.async(fn -> Bridge.lookup(conn, name, newer_than: first) end)
        second = Bridge.put(conn, 2, name: name)
        assert Task.await(waiting) == second
        assert Bridge.get(conn, name, take: true) == {:ok, 2}
      end

      test "channels", %{conn: conn} do
        {:ok, channel} = Channel.open(conn, name = unique(), depth: 1)
        assert {:error, {:bad_request, _}} = Channel.open(conn, name, depth: 2)
        {:ok, log} = Channel.open(conn, name, group: :log)
        assert Channel.await_groups(channel, 1) == :ok
        assert Channel.send(channel, 1) == :ok
        assert Channel.send(channel, :lost, timeout: 150) == {:error, :timeout}
        reader = Task.async(fn -> Enum.to_list(Channel.stream(log)) end)
        for item <- 2..4, do: :ok = Channel.send(channel, item)
        assert Channel.finish(channel) == :ok
        assert Task.await(reader) == [1, 2, 3, 4]
        assert Channel.send(channel, 5) == {:error, {:channel_closed, :finished}}
        assert {Channel.delete(channel), Channel.close(channel)} == {:ok, :ok}
        assert Channel.recv(channel) == {:error, {:channel_closed, :closed}}
      end

      test "a durable group's claims outlast errors and deaths", %{conn: conn} do
        {:ok, sender} = Channel.open(conn, name = unique())
        {:ok, first} = Channel.open(conn, name, group: :log, durable: true)
        Channel.close(first)
        for item <- 1..2, do: :ok = Channel.send(sender, item)
        {:ok, log} = Channel.open(conn, name, group: :log)
        assert_raise RuntimeError, fn -> Channel.claim(log, fn 1 -> raise "no" end) end
        {_, watched} = spawn_monitor(fn -> Channel.claim(log, &Process.exit(self(), &1)) end)
        assert_receive {:DOWN, ^watched, _, _, 1}, 20_000
        results = for _ <- 1..2, do: Channel.claim(log, &(10 * &1))
        assert Enum.sort(results) == [ok: 10, ok: 20]
        assert {:ok, %{queued: 0, claimed: 0, dropped: 0, redelivered: 2}} = Channel.stats(log)
        assert Channel.delete_group(log) == :ok
        assert Channel.recv(log) == {:error, {:channel_closed, :deleted}}
      end

      test "several senders, and batches", %{conn: conn} do
        assert {:error, {:bad_request, _}} = Channel.open(conn, unique(), senders: 0)
        {:ok, one} = Channel.open(conn, name = unique(), senders: 2)
        {:ok, other} = Channel.open(conn, name)
        assert Channel.finish(one) == :ok
        for item <- 1..3, do: :ok = Channel.send(other, item)
        assert {:error, {:bad_request, _}} = Channel.recv_many(one, 0)

        assert {Channel.recv_many(one, 2), Channel.recv_many(one, 2)} ==
                 {{:ok, [1, 2]}, {:ok, [3]}}

        asking = Task.async(fn -> Channel.request(other, 4) end)
        {:ok, [request]} = Channel.next_requests(one, 8)
        assert {Request.reply(request, -request.value), Task.await(asking)} == {:ok, {:ok, -4}}
        assert Channel.finish(other) == :ok
        assert Channel.recv_many(one, 2) == {:error, {:channel_closed, :finished}}
      end

      test "requests, and a server that crashes", %{conn: conn} do
        {:ok, channel} = Channel.open(conn, unique())
        assert Channel.request(channel, :never_served, timeout: 10) == {:error, :timeout}

        spawn(fn ->
          for request <- Channel.requests(channel) do
            case request.value do
              0 -> Request.fail(request, "zero")
              "crash" -> exit(:crashed)
              n -> Request.reply(request, 2 * n)
            end
          end
        end)

        assert Channel.request(channel, 21) == {:ok, 42}
        assert Channel.request(channel, 0) == {:error, {:request_failed, "zero"}}
        assert Channel.request(channel, :crash) == {:error, {:request_failed, :dropped}}
      end

      test "more waiters than dirty schedulers hold nobody up", %{conn: conn} do
        {:ok, channel} = Channel.open(conn, unique())

        waiters =
          for _ <- 1..60, do: Task.async(fn -> Channel.recv(channel, timeout: :infinity) end)

        for item <- 1..60, do: :ok = Channel.send(channel, item)
        assert Enum.sort(Task.await_many(waiters, 30_000)) == for(item <- 1..60, do: {:ok, item})
      end
    end
  end

  test "an import is the arena's memory, so passing it on copies nothing" do
    conn = connect([])
    {:ok, ref} = Bridge.to_dlpack(conn, :binary.copy("a", 4096))
    {:ok, copied} = Bridge.from_dlpack(conn, ref, copy: true)
    {:ok, shared} = Bridge.from_dlpack(conn, ref, take: true)
    strict = connect(strict: true)

    assert {:ok, %Ref{route: :shared} = part} =
             Bridge.to_dlpack(strict, binary_part(shared, 9, 99))

    assert Bridge.to_dlpack(strict, copied) == {:error, :zero_copy_unavailable}
    plain = connect(enabled: false, allow_fallback: false)
    assert Bridge.from_dlpack(plain, part) == {:error, :zero_copy_unavailable}
    Bridge.close(conn, part)
  end

  test "a supervisor restarts a killed connection, whose imports stay valid" do
    conn = connect(name: Restarted)
    {:ok, ref} = Bridge.to_dlpack(Restarted, data = :binary.copy("a", 4096))
    {:ok, channel} = Channel.open(Restarted, unique())
    {:ok, kept} = Bridge.from_dlpack(Restarted, ref)
    Process.exit(conn, :kill)
    assert {:error, {:worker_unavailable, _}} = Channel.recv(channel, timeout: :infinity)
    Enum.find(Stream.repeatedly(fn -> Process.whereis(Restarted) end), &(&1 not in [nil, conn]))
    assert {Bridge.from_dlpack(Restarted, ref, take: true), kept} == {{:ok, data}, data}
  end

  test "a missing worker is an error of the call, not of the supervision tree" do
    conn = connect(endpoint: "/nowhere/bridge")
    assert {:error, {:worker_unavailable, "no worker is running" <> _}} = Bridge.put(conn, 1)
  end
end
