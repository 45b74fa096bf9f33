# Calls a Python model with no Port. With model.py running, from clients/elixir:
# mix run ../../examples/elixir/call_model.exs
{:ok, _} = Supervisor.start_link([{Bridge, name: Models}], strategy: :one_for_one)
{:ok, model} = Bridge.Channel.open(Models, "model")

data = for x <- [1, 2, 3, 6, 5, 4], into: <<>>, do: <<x::float-32-native>>
x = %Bridge.Tensor{data: data, dtype: :f32, shape: {2, 3}}
{:ok, %{"scores" => scores, "best" => best}} = Bridge.Channel.request(model, %{x: x})

IO.inspect({for(<<score::float-32-native <- scores.data>>, do: score), scores.shape, best})
