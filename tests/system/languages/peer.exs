# The Elixir side of `test_elixir.py`. It keeps what it imports until it is told to forget.
{:ok, conn} = Bridge.start_link()

for line <- IO.stream(:stdio, :line) do
  result =
    case String.trim(line) do
      "own" ->
        data = for x <- 1..6, into: <<>>, do: <<x::float-32-native>>
        Bridge.to_dlpack(conn, data, dtype: :float32, shape: [2, 3], name: "out")

      "pass" ->
        with {:ok, value} <- Bridge.get(conn, "in", take: true) do
          Process.put(make_ref(), value)
          Bridge.put(conn, value, name: "out")
        end

      "forget" ->
        for key <- Process.get_keys(), is_reference(key), do: Process.delete(key)
        {:ok, :erlang.garbage_collect()}
    end

  IO.puts(if match?({:ok, _}, result), do: "ok", else: inspect(result))
end
