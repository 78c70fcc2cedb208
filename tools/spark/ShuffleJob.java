import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.LongStream;
import org.apache.spark.Success$;
import org.apache.spark.TaskFailedReason;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerTaskEnd;
import scala.Tuple2;

/**
 * ShuffleJob [FILE]: sums the file's lines, or else the numbers under 8,000, through a shuffle. It is slow
 * enough for an executor to leave meanwhile.
 */
public class ShuffleJob {
  private static final int MAPS = 8;
  private static final int REDUCES = 24;

  public static void main(String[] arguments) {
    JavaSparkContext spark = new JavaSparkContext();
    AtomicInteger maps = new AtomicInteger();
    AtomicInteger failures = new AtomicInteger();
    spark.sc().addSparkListener(new SparkListener() {
      @Override
      public void onTaskEnd(SparkListenerTaskEnd end) {
        if (end.reason() == Success$.MODULE$) {
          maps.addAndGet(end.taskType().equals("ShuffleMapTask") ? 1 : 0);
          System.out.println("Finished " + end.taskType() + " on executor " + end.taskInfo().executorId());
        } else if (((TaskFailedReason) end.reason()).countTowardsTaskFailures()) {
          failures.incrementAndGet();
        }
      }
    });
    JavaRDD<Long> numbers = arguments.length > 0
        ? spark.textFile(arguments[0], MAPS).map(Long::valueOf)
        : spark.parallelize(LongStream.range(0, 8000).boxed().toList(), MAPS);
    long reduceMs = spark.getConf().getLong("spark.shuffleJob.reduceMs", 2000);
    int planned = numbers.getNumPartitions();
    long sum = numbers
        .mapToPair(number -> {
          Thread.sleep(3);
          return new Tuple2<>(number % REDUCES, number);
        })
        .reduceByKey(Long::sum, REDUCES)
        .map(pair -> {
          Thread.sleep(reduceMs);
          return pair._2();
        })
        .reduce(Long::sum);
    spark.stop();
    System.out.printf("Sum %d, failed tasks %d, maps run again %d%n", sum, failures.get(), maps.get() - planned);
  }
}
