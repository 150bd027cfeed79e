"""The equilibrium solver: take rates that meet every group's limits when all ads bid them together.

A response curve assumes that rivals keep their logged bids, but a plan changes all bids at once. So the solver
runs a damped fixed-point iteration. Each round updates some groups' rates, replays the log with all current
bids (a joint replay), and calibrates the curves to the result. It starts from the keyword bids.

1. Search (`search`), for at most `max_rounds` rounds, moves groups toward their goals and into their bands.
   It follows the calibrated curves, or interpolates between earlier replays (`bracket`).
2. Repair (`repair`) lowers the rates of groups that still exceed a cost limit or miss `min_roi`. The reductions
   grow geometrically and end at `alpha_min`, so this phase terminates.
3. If the plan gains nothing and no limit requires it, all ads return to their keyword bids (`solver`).

`BiddingProblem` defines groups, bands and the step range. `state` defines the masks that both phases read. In
this package, rates have shape (ad_count,), and other arrays have shape (group_count,) unless stated.
`array[problem.group_index]` broadcasts from groups to ads, and `array[problem.group_campaign]` from campaigns
to groups.
"""
