"""From the steps that really ran to a record of counts and sums. It only looks, and knows nothing of probes."""
