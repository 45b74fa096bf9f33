# Prints the median microseconds for Elixir to get 64 MiB from Python and read a byte of every page:
# by an import, and through a Port. The arguments are a Python interpreter and the number of rounds.
[python, rounds] = System.argv()
size = 64 * 1024 * 1024

sender = """
import sys, bridge
data = bytes([1]) * #{size}
bridge.connect().to_dlpack(data, name="benchmark")
while sys.stdin.buffer.read(4):
    sys.stdout.buffer.writelines([len(data).to_bytes(4), data])
    sys.stdout.flush()
"""

port = Port.open({:spawn_executable, python}, [:binary, packet: 4, args: ["-c", sender]])
{:ok, conn} = Bridge.start_link()
{:ok, ref} = Bridge.lookup(conn, "benchmark")

defmodule Pages do
  def sum(<<first, _::binary-size(4095), rest::binary>>, total), do: sum(rest, total + first)
  def sum("", total), do: total
end

median = fn get ->
  times =
    for _ <- 0..String.to_integer(rounds) do
      {time, 16_384} = :timer.tc(fn -> Pages.sum(get.(), 0) end)
      :erlang.garbage_collect()
      time
    end

  Enum.at(Enum.sort(tl(times)), div(length(times) - 1, 2))
end

imported = median.(fn -> elem(Bridge.from_dlpack(conn, ref), 1) end)
piped = median.(fn -> Port.command(port, "") && receive(do: ({^port, {:data, data}} -> data)) end)
IO.puts("#{imported} #{piped}")
