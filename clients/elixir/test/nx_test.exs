defmodule Bridge.NxTest do
  use ExUnit.Case
  alias Bridge.{Channel, Ref, Request, Tensor}

  @compile {:no_warn_undefined, [Nx, Nx.Batch, :telemetry]}

  defp unique, do: "test-#{System.os_time()}"
  defp connect(options), do: start_supervised!({Bridge, options}, id: make_ref())

  defp through(conn, value, options \\ []) do
    {:ok, ref} = Bridge.put(conn, value)
    {:ok, found} = Bridge.get(conn, ref, [take: true] ++ options)
    found
  end

  @tag :without_nx
  test "asking for Nx where there is none is an error, and takes nothing" do
    {:ok, ref} = Bridge.put(conn = connect([]), 1)
    assert {:error, {:unsupported_type, _}} = Bridge.get(conn, ref, framework: :nx, take: true)
    assert {:error, {:bad_request, _}} = Bridge.get(conn, ref, framework: :numpy, take: true)
    assert Bridge.get(conn, ref, take: true) == {:ok, 1}
  end

  for {route, enabled} <- [staged: true, inline: false] do
    describe "#{route}:" do
      @describetag :with_nx
      setup do: [conn: connect(enabled: unquote(enabled))]

      test "every type and shape comes back", %{conn: conn} do
        for type <- ~w(s8 s16 s32 s64 u8 u16 u32 u64 f16 bf16 f32 f64 c64 c128)a,
            shape <- [{}, {5}, {2, 3, 1}] do
          tensor = Nx.iota(shape, type: type)
          assert through(conn, tensor) == tensor
          assert through(conn, {tensor, [%{"a" => tensor}]}) == {tensor, [%{"a" => tensor}]}
        end
      end

      test "the reader may choose", %{conn: conn} do
        {nx, plain} = {Nx.u8([1, 0]), %Tensor{data: <<1, 0>>, dtype: "uint8", shape: [2]}}
        assert through(conn, [nx, plain]) == [nx, plain]
        assert through(conn, [nx, plain], framework: :none) == [plain, plain]
        assert through(conn, %{plain | dtype: "bool"}, framework: :nx) == nx
        {:ok, ref} = Bridge.put(conn, nx)
        assert Bridge.from_dlpack(conn, ref, take: true) == {:ok, <<1, 0>>}

        for other <- [%{plain | data: "", shape: [0, 2]}, %{plain | dtype: "|S1"}],
            do: assert(through(conn, other, framework: :nx) == other)
      end

      test "channels and requests", %{conn: conn} do
        {:ok, channel} = Channel.open(conn, unique(), framework: :nx)
        :ok = Channel.send(channel, %Tensor{data: <<7>>})
        assert Channel.recv(channel) == {:ok, Nx.u8([7])}
        batch = Nx.Batch.stack([Nx.f32([1, 2]), Nx.f32([3, 4])])
        asking = Task.async(fn -> Channel.request(channel, %{x: batch}) end)
        {:ok, request} = Channel.next_request(channel)
        :ok = Request.reply(request, Nx.sum(request.value["x"], axes: [1]))
        assert Task.await(asking) == {:ok, Nx.f32([3, 7])}
      end

      test "a struct that is a container is its fields, and other things are refused", c do
        [{module, _} | _] =
          Code.compile_string("""
          defmodule Layer#{System.unique_integer([:positive])} do
            @derive {Nx.Container, containers: [:w], keep: [:name]}
            defstruct [:w, :name]
          end
          """)
          |> Enum.reverse()

        layer = struct(module, w: Nx.f32([1]), name: "dense")
        assert through(c.conn, [layer]) == [%{"w" => Nx.f32([1]), "name" => "dense"}]

        for bad <- [Nx.vectorize(Nx.iota({2}), :a), Nx.template({2}, :f32), URI.parse("a")],
            do: assert({:error, {:unsupported_type, _}} = Bridge.put(c.conn, bad))
      end
    end
  end

  @tag :with_nx
  test "an import is in the arena, so passing it on copies nothing" do
    found = through(conn = connect([]), Nx.iota({64, 64}))
    assert {:ok, %Ref{route: :shared, shape: [64, 64]} = ref} = Bridge.put(conn, found)
    Bridge.close(conn, ref)
  end

  def forward(name, measurements, metadata, to), do: send(to, {name, measurements, metadata})

  @tag :with_nx
  test "events go to :telemetry" do
    names = for name <- [:export, :fallback], do: [:bridge, :zero_copy, name]
    :telemetry.attach_many(__MODULE__, names, &__MODULE__.forward/4, self())
    on_exit(fn -> :telemetry.detach(__MODULE__) end)
    {:ok, %Ref{ref: id}} = Bridge.to_arrow(connect([]), "abc")
    Bridge.from_arrow(connect(enabled: false), id, take: true)
    assert_received {[:bridge, :zero_copy, :export], %{bytes: 3, duration_ms: _}, %{ref: ^id}}
    assert_received {[_, _, :fallback], _, %{operation: :import, reason: :disabled}}
  end
end
