import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.retry.RetryNTimes;

/**
 * A Curator client for tests. Its argument is ZooKeeper's address.
 *
 * <p>Each input line is {@code acquire TYPE PATH TIMEOUT_MS} or {@code release TYPE PATH}, where
 * TYPE is mutex, read, write or latch. The response is {@code true}, or {@code false} on a timeout.
 */
public class RecipePeer {
  private final CuratorFramework client;
  private final Map<String, InterProcessMutex> mutexes = new HashMap<>();
  private final Map<String, InterProcessReadWriteLock> readWriteLocks = new HashMap<>();
  private final Map<String, LeaderLatch> latches = new HashMap<>();

  private RecipePeer(CuratorFramework client) {
    this.client = client;
  }

  public static void main(String[] args) throws Exception {
    var client = CuratorFrameworkFactory.newClient(args[0], 60_000, 60_000, new RetryNTimes(3, 100));
    client.start();
    client.blockUntilConnected();
    var peer = new RecipePeer(client);
    System.out.println("ready");
    var input = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = input.readLine()) != null; ) {
      String[] words = line.split(" ");
      if (words[0].equals("acquire")) {
        System.out.println(peer.acquireLock(words[1], words[2], Long.parseLong(words[3])));
      } else {
        peer.releaseLock(words[1], words[2]);
        System.out.println(true);
      }
    }
    client.close();
  }

  private boolean acquireLock(String type, String path, long timeoutMs) throws Exception {
    if (!type.equals("latch")) {
      return getLock(type, path).acquire(timeoutMs, TimeUnit.MILLISECONDS);
    }
    var latch = new LeaderLatch(client, path);
    latches.put(path, latch);
    latch.start();
    // The latch creates its node in the background. The timeout starts once the node exists.
    while (latch.getOurPath() == null) {
      Thread.sleep(5);
    }
    boolean isLeader = latch.await(timeoutMs, TimeUnit.MILLISECONDS);
    if (!isLeader) {
      releaseLock(type, path);
    }
    return isLeader;
  }

  private void releaseLock(String type, String path) throws Exception {
    if (!type.equals("latch")) {
      getLock(type, path).release();
      return;
    }
    var latch = latches.remove(path);
    String node = latch.getOurPath();
    latch.close();
    // The latch also deletes its node in the background.
    while (client.checkExists().forPath(node) != null) {
      Thread.sleep(5);
    }
  }

  private InterProcessMutex getLock(String type, String path) {
    if (type.equals("mutex")) {
      return mutexes.computeIfAbsent(path, key -> new InterProcessMutex(client, key));
    }
    var lock = readWriteLocks.computeIfAbsent(path, key -> new InterProcessReadWriteLock(client, key));
    return type.equals("read") ? lock.readLock() : lock.writeLock();
  }
}
