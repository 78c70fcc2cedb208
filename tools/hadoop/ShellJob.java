import java.io.IOException;
import java.nio.charset.StandardCharsets;
import org.apache.hadoop.conf.Configured;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.Mapper;
import org.apache.hadoop.mapreduce.lib.input.NLineInputFormat;
import org.apache.hadoop.mapreduce.lib.output.NullOutputFormat;
import org.apache.hadoop.util.Tool;
import org.apache.hadoop.util.ToolRunner;

/** ShellJob MAPS SCRIPT: a MapReduce job, each of whose maps runs the script. */
public class ShellJob extends Configured implements Tool {
    public static class Map extends Mapper<Object, Object, Object, Object> {
        /** The status of a process that SIGTERM has ended. */
        private static final int TERMINATED = 128 + 15;

        @Override
        protected void map(Object offset, Object script, Context context)
                throws IOException, InterruptedException {
            int status = new ProcessBuilder("sh", "-c", script.toString()).inheritIO().start().waitFor();
            // YARN signals the whole container. A failure reported now could reach the master
            // before the news of the preemption does, and would then count against the job.
            if (status == TERMINATED) {
                Thread.sleep(Long.MAX_VALUE);
            }
            if (status != 0) {
                throw new IOException("the script failed with status " + status);
            }
        }
    }

    @Override
    public int run(String[] arguments) throws Exception {
        Path input = new Path(getConf().get("hadoop.tmp.dir"), "input-" + System.nanoTime());
        try (var file = input.getFileSystem(getConf()).create(input)) {
            String lines = (arguments[1] + "\n").repeat(Integer.parseInt(arguments[0]));
            file.write(lines.getBytes(StandardCharsets.UTF_8));
        }
        Job job = Job.getInstance(getConf(), "shell");
        job.setMapperClass(Map.class);
        job.setNumReduceTasks(0);
        job.setInputFormatClass(NLineInputFormat.class);
        job.setOutputFormatClass(NullOutputFormat.class);
        NLineInputFormat.addInputPath(job, input);
        job.submit();
        System.out.println(job.getJobID().toString().replace("job_", "application_"));
        return 0;
    }

    public static void main(String[] arguments) throws Exception {
        System.exit(ToolRunner.run(new ShellJob(), arguments));
    }
}
