-- Compares checkpoints with the slot's dataset, records a rollback if one is lost, and starts an epoch under
-- a new replication id. Returns whether write batches may run, the dataset id, and the rollback id or 0.

local replication_id, permission = tonumber(ARGV[2]), tonumber(ARGV[3])
local started_empty, new_dataset_id = ARGV[4] == '1', tonumber(ARGV[5])
-- Each checkpoint has four arguments: sequence, dataset id, replication id, and whether it is for our address.
local FIRST_CHECKPOINT_ARGUMENT = 6

-- The values of `EpochPermission`.
local PERMIT_NEW_DATASETS, PERMIT_ALL = 1, 2
-- The dataset fields with the replication id under which the key was created, and the time in microseconds.
local ORIGINAL_REPLICATION_ID, CREATED_AT = 8, 9
local MAX_EARLIER_EPOCHS = 16

local now_micros = time[1] * 1000000 + time[2]
local stored = load_dataset()
local dataset = stored or {
  new_dataset_id, false, now_micros, now_micros, started_empty and now_micros or 0, 0, {}, replication_id, now_micros,
}
local is_changed = false

local function start_epoch(min_sequence)
  local epochs = dataset[EARLIER_EPOCHS]
  if dataset[LAST_SEQUENCE] > dataset[FIRST_SEQUENCE] then
    epochs[#epochs + 1], epochs[#epochs + 2] = dataset[FIRST_SEQUENCE], dataset[LAST_SEQUENCE]
  end
  if #epochs > 2 * MAX_EARLIER_EPOCHS then
    table.remove(epochs, 1)
    dataset[SETTLED_SEQUENCE] = math.max(dataset[SETTLED_SEQUENCE], (table.remove(epochs, 1)))
  end
  local sequence = math.max(now_micros, dataset[LAST_SEQUENCE] + 1, min_sequence + 1)
  dataset[REPLICATION_ID], dataset[FIRST_SEQUENCE], dataset[LAST_SEQUENCE] = replication_id, sequence, sequence
  is_changed = true
end

for i = FIRST_CHECKPOINT_ARGUMENT, #ARGV, 4 do
  local sequence, is_same_dataset = tonumber(ARGV[i]), tonumber(ARGV[i + 1]) == dataset[DATASET_ID]
  if (is_same_dataset or ARGV[i + 3] == '1') and not contains_sequence(dataset, sequence) then
    start_epoch(sequence)
    -- If a running server had the write and then got a new dataset key, it was emptied on purpose.
    if sequence < dataset[CREATED_AT] and tonumber(ARGV[i + 2]) == dataset[ORIGINAL_REPLICATION_ID] then
      dataset[SETTLED_SEQUENCE] = math.max(dataset[SETTLED_SEQUENCE], sequence)
    else
      -- The recounts that follow cover every earlier write, whichever sidecar reports it later.
      dataset[SETTLED_SEQUENCE], dataset[ROLLBACK_ID] = dataset[FIRST_SEQUENCE], dataset[FIRST_SEQUENCE]
      call('UNLINK', get_shard_key('recounted'))
    end
  end
end

if dataset[REPLICATION_ID] ~= replication_id and permission >= (stored and PERMIT_ALL or PERMIT_NEW_DATASETS) then
  start_epoch(0)
end
if is_changed then
  call('SET', dataset_key, pack(dataset))
end
return { dataset[REPLICATION_ID] == replication_id and 1 or 0, dataset[DATASET_ID], dataset[ROLLBACK_ID] }
