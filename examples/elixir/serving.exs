# An Nx.Serving whose model is in Python. It batches its callers' inputs, and sends each batch
# through shared memory. With model.py running, in a project that has both Bridge and Nx:
# mix run serving.exs
{:ok, _} = Application.ensure_all_started(:nx)

serving =
  Nx.Serving.new(fn _options ->
    {:ok, model} = Bridge.Channel.open(Models, "model", framework: :nx)

    fn batch ->
      {:ok, %{"scores" => scores}} = Bridge.Channel.request(model, %{x: batch})
      scores
    end
  end)

children = [
  {Bridge, name: Models},
  {Nx.Serving, serving: serving, name: Scorer, batch_size: 8, batch_timeout: 10}
]

{:ok, _} = Supervisor.start_link(children, strategy: :rest_for_one)

[[1, 2, 3], [6, 5, 4]]
|> Task.async_stream(&Nx.Serving.batched_run(Scorer, Nx.Batch.stack([Nx.f32(&1)])), timeout: 60_000)
|> Enum.each(fn {:ok, scores} -> IO.inspect(Nx.to_list(scores)) end)
