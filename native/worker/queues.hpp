// The worker's side of channels, calls and names: it makes and ends them, and repairs what a dead
// client left. It decides nothing. Use it from one thread.
#pragma once

#include "ledger.hpp"

namespace bridge {

class Queues {
 public:
  Queues(Keeper& keeper, Ledger& ledger)
      : keeper_(keeper), control_(keeper.control()), ledger_(ledger) {}

  // After `Ledger::recover`. Only these channels and groups are kept.
  void recover(const std::map<Ticket, std::vector<uint64_t>>& channels);
  std::vector<std::pair<uint64_t, Ticket>> names() const;  // each one's place and handle

  // How far the last worker had got with a step. A handle that was not sent can be sent again.
  bool was_sent(Ticket handle) const;
  bool was_claimed(Ticket channel, uint64_t group, uint64_t cursor) const;
  bool has_claimed(uint64_t call, uint64_t session) const;

  Ticket create();  // with no group. Throws TableFull, as `add_group` does.
  void finish(Ticket channel);
  bool is_finished(Ticket channel) const;
  void remove(Ticket channel);
  void wake_all(Ticket channel) { wake(control_.queue(channel)); }

  // It gets what is sent from now on.
  uint64_t add_group(Ticket channel, uint32_t depth, bool drops_oldest);
  void set_limit(Ticket channel, uint64_t group, uint32_t depth, bool drops_oldest);
  void remove_group(Ticket channel, uint64_t group);
  uint64_t backlog(Ticket channel, uint64_t group) const;

  // Asks clients to wake the worker at the next change of that channel, or of its own calls.
  // The result differs from the last one if there has been such a change since.
  uint64_t listen(Ticket channel);
  uint64_t listen_for_reply(uint64_t call) { return count_of(control_.replies(call)); }

  // Fails the calls that a session had claimed. Also wakes everyone, as it may have been about to.
  void after_death(uint64_t session);

  // A sweep finds the handles that were meant to be sent or named, and that nobody will ever get.
  // Each call of `strays` gives a slice of them.
  void begin_sweep() { sweeps_ = sweep_from_ ? 2 : 1; }
  bool is_sweeping() const { return sweeps_; }
  std::vector<Ticket> strays();

  // Returns a receipt to its group. False if it has none any more, and so must be closed.
  bool give_back(Ticket receipt);
  void trim_returns();  // so that receivers need not look at them

  // A name's entry is known by the place that its handles have.
  uint64_t add_name();
  void remove_name(uint64_t place);
  bool set_name(uint64_t place, Ticket handle);  // false if the handle has closed
  Ticket named(uint64_t place) const { return control_.name(place).load(); }

  bool is_unplaced(Ticket handle, uint64_t producer) const;  // and open, and that session's
  bool is_placed(Ticket handle) const;                       // it has been sent or named
  bool is_open_call(uint64_t call) const;                    // its sender has not hung up

 private:
  bool is_wanted(Ticket handle) const;
  bool is_open(Ticket handle) const { return is_live(control_.slot(handle).word.load(), handle); }
  bool has_group(uint64_t receipt_place) const;
  void wake(Queue& queue);
  static uint64_t count_of(Bell& bell) { return bell.listen(Bell::kWorker) / (2 * Bell::kWorker); }

  const Keeper& keeper_;
  const Control& control_;
  Ledger& ledger_;
  IndexPool queue_pool_{kQueues, "channels"}, name_pool_{kNames, "names"};
  std::vector<Ticket> open_;
  uint64_t last_group_ = 0, last_name_ = 0;
  uint32_t sweeps_ = 0, sweep_from_ = 0;  // passes over the slots, and where the first has got to
};

}  // namespace bridge
