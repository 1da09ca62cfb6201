-- The slot's dataset key, which shows whether Redis still has an acknowledged write. docs/storage.md has
-- its format.
--
-- Each write batch takes the next sequence number. An epoch is a range of consecutive numbers under one
-- replication id. It starts at Redis's clock in microseconds, so no number is reused after a rollback.

-- luacheck: push ignore 211 (not every script uses every definition)
local dataset_key = get_shard_key('dataset')

-- The fields of a dataset. The indexes are stored.
local DATASET_ID, REPLICATION_ID, FIRST_SEQUENCE, LAST_SEQUENCE = 1, 2, 3, 4
local SETTLED_SEQUENCE, ROLLBACK_ID, EARLIER_EPOCHS = 5, 6, 7

local function load_dataset()
  local packed = call('GET', dataset_key)
  return packed and unpack_values(packed)
end

-- Whether the write batch `sequence` is in this dataset, or its loss needs no further report.
local function contains_sequence(dataset, sequence)
  if sequence >= dataset[FIRST_SEQUENCE] then
    return sequence <= dataset[LAST_SEQUENCE]
  end
  local epochs = dataset[EARLIER_EPOCHS]
  for i = 1, #epochs, 2 do
    if sequence >= epochs[i] and sequence <= epochs[i + 1] then
      return true
    end
  end
  return sequence <= dataset[SETTLED_SEQUENCE]
end
-- luacheck: pop

