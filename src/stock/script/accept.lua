-- Ends the slot's rollback if its id is ARGV[2], or whatever its id if that is absent. Returns 1 if it did.

local dataset, expected_id = load_dataset(), tonumber(ARGV[2])
if not dataset or dataset[ROLLBACK_ID] == 0 or (expected_id and expected_id ~= dataset[ROLLBACK_ID]) then
  return 0
end
dataset[ROLLBACK_ID] = 0
call('UNLINK', get_shard_key('recounted'))
call('SET', dataset_key, pack(dataset))
return 1
